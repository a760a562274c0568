"""What algorithms are written on: their base class, `Learner`, `Update`, advantages and losses."""
