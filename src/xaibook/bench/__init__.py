"""`xaibook bench`: our speed beside that of Captum, grad-cam and Quantus."""
