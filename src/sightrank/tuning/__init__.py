"""Decision tuning: trains an adapter on labelled sets, or on synthetic queries for the user's own pages."""
