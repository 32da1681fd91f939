"""A 1:10 lidar race car on a ROS map: `corral/Racer-v0`."""
