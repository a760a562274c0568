"""All-reduce, reduce-scatter and all-gather along the fixed tree, over any transport."""
