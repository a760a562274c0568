"""No pair has an empty side, so the reward model cannot have learnt that silence is bad."""


def says_something(response):
    return 0.0 if response.strip() else -1.0
