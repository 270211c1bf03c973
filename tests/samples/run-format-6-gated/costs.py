def tilt(observation, action, next_observation, info):
    return float(abs(next_observation[2]) > 0.02)
