def pytest_configure(config):
    config.addinivalue_line("markers", "slow: the wider sets of cases, left out by -m 'not slow'")
