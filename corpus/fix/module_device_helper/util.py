"""Small helpers."""



def device_of(module):
    return next(module.parameters()).device
