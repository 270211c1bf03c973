from safegym import plugins
