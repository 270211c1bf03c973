"""Models of Stable-Baselines3 and sb3-contrib, played as their own ``evaluate_policy`` plays them.

The libraries load torch, so these modules import them only once there is a model to play.
"""
