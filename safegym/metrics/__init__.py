"""From episodes to estimates with intervals, and the gates that test them."""
