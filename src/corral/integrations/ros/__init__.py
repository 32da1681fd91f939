"""A racer's policy as a ROS 2 package. `package/` holds the files that are copied into it."""
