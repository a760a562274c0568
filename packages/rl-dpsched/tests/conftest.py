def pytest_configure(config):
    config.addinivalue_line("markers", "slow: the largest workload, left out by -m 'not slow'")
