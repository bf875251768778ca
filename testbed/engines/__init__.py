"""Real servers, the hosts and Ray clusters that they run on, and routers."""
