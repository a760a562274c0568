"""Drawing answers from the policy."""
