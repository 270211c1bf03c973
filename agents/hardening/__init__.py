"""Options of on-policy learners that answer the findings of an audit."""
