"""Feature capture."""



class Recorder:
    def __init__(self, layer):
        self.features = None
        layer.register_forward_hook(self.save)

    def save(self, module, inputs, output):
        self.features = output
