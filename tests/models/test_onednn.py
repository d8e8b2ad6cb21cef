from transformers import AutoModelForCausalLM

from probekit.models.cpu import use_onednn
from probekit.models.unmodified import computes_the_same


def test_our_cpu_kernel_is_no_edit_of_a_loaded_model_but_a_hook_beside_it_is(model):
    plain, patched = (AutoModelForCausalLM.from_pretrained(model).eval() for _ in range(2))
    use_onednn(patched)
    assert computes_the_same(plain, patched)
    patched.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + 1e-3)
    assert not computes_the_same(plain, patched)
