def pytest_configure(config):
    config.addinivalue_line("markers", "slow: too long for every run of the tests")
