"""What outlasts the kernel: the HTML report, and the still picture that a notebook keeps."""
