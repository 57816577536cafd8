"""The results folders of nnU-Net v2.

`folder` finds the files, `plans` turns the JSON among them into settings, `network` turns the weights into a graph, and
`reading` joins them. What cannot be reproduced exactly is refused by its name.
"""
