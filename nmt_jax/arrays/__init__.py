"""Token arrays and the counter hash: what data, models and decoding all share."""
