ATTRIBUTES = {"color": 3, "type": 5}
