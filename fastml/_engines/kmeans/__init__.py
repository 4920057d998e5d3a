"""K-means: seeding, and assigning rows to centres as float64 direct differences would."""
