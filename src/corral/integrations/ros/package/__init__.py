"""The Python modules of an exported package. They run on the car, and import nothing of Corral."""
