"""Options."""



class Options:
    batchSize = 8
    frames = 3


opt = Options()
