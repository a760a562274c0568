def pytest_configure(config):
    config.addinivalue_line("markers", "slow: wide matrices of cases, left out by -m 'not slow'")
