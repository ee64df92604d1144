"""The Vulkan host, through ctypes."""
