"""The cost of exact mode: a GRPO update on samples of about 1,000 tokens, with and without it."""

import argparse

from workloads import in_new_process, make_samples, time_updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    samples, default = make_samples([880, 940, 905, 860], prompt_length=100, group_size=2), None
    for name in ("default", "exact"):
        settings = {"exact": name == "exact", "dtype": options.dtype}
        found = in_new_process(time_updates, samples, options.updates, settings)
        default = default or found
        print(
            f"{name:8} {found['seconds']:6.2f} s  {found['seconds'] / default['seconds']:.2f}x  "
            f"peak {found['peak']:.2f} GiB  gradient norm {found['grad_norm']:.6f}"
        )


if __name__ == "__main__":
    main()
