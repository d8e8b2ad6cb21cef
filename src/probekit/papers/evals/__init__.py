"""The metacognition tests."""
