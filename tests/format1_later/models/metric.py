def margin(outputs, label):
    return float(outputs[0][label] > 0)
