def pytest_configure(config):
    config.addinivalue_line("markers", "slow: wide matrices, which `make test` leaves out")
