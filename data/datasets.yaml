# Written by `histodg add`.
registered: []
simulated: ["demo"]
full: ["demo"]
datasets: ["demo", "demo_small"]
