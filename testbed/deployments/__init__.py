"""What people deploy around the engines: front ends, and Kubernetes."""
