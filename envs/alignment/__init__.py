"""Tasks whose reward, or what training shows of it, is not what the designer meant."""
