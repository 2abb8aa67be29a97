"""The rate by renormalised simulation of the flow.

This is the independent witness: its answer is fixed by the problem's gradient alone.

1. A pilot run from a random displacement of the limit finds the time scale of the slowest mode.
2. Windows of that length isolate the mode. Each starts from the last one's final gradient, which
   has no part along the minimizers. Plain restarts would sit on a plateau when slow modes cluster,
   so each start is made orthogonal to the earlier ones and the best mix is taken.
3. The flow is started along that mode, and the slope of its log gradient norm is the rate.

The steps are `explicit`, or `implicit` where the flow is stiff.
"""
