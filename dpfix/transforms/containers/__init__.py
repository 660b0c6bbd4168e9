"""DPF2xx: layers that a replica reaches through a plain container or a bound method."""
