def brevity(response):
    return -len(response) / 10
