"""Finding a file's classes and functions by name."""


def test_a_name_that_a_run_saw_may_be_gone_from_the_patched_file(reveal):
    _, file = reveal.load("class Net:\n    def step(self):\n        pass\n")
    assert file.defined_as("Net.step").name == "step"
    assert file.defined_as("Net.forward") is None
