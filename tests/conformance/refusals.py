ROWS = []


def row_of(op, reason):
    return True


def unused(rows):
    return []
