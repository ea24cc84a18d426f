"""The build folders of `torch.utils.cpp_extension.load`."""
