//! Chooses a device, a port and a GID from those that a machine has.

use crate::{Result, ensure, error};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv6Addr};

/// The settings `rdma.*`. What is not set is chosen.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum GidKind {
    InfiniBand,
    #[strum(to_string = "RoCE v1")]
    RoceV1,
    #[strum(to_string = "RoCE v2")]
    RoceV2,
}

#[derive(Clone, Copy, Debug)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub kind: GidKind,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub is_active: bool,
    pub lid: u16,
    pub mtu: u32,
    pub gids: Vec<Gid>,
}

impl std::fmt::Display for Gid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}, {})", self.index, self.address.to_canonical(), self.kind)
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl Gid {
    /// Lower is better. The address that reached the other end over TCP is known to have a route.
    fn preference(&self, local: Option<IpAddr>) -> u8 {
        let address = self.address.to_canonical();
        match self.kind {
            GidKind::RoceV2 if Some(address) == local.map(|local| local.to_canonical()) => 0,
            GidKind::InfiniBand => 1,
            GidKind::RoceV2 if address.is_ipv4() => 2,
            GidKind::RoceV2 if !self.address.is_unicast_link_local() => 3,
            GidKind::RoceV2 => 4,
            GidKind::RoceV1 => 5,
        }
    }
}

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Selection {
    /// `local` is this end's address in the control connection.
    pub fn choose<'a>(&self, all: &'a [Port], local: Option<IpAddr>) -> Result<(&'a Port, Gid)> {
        ensure!(
            !all.is_empty(),
            System,
            "there is no RDMA device; load its driver, install ibverbs-providers, and in a container pass /dev/infiniband"
        );
        let is_named = |port: &&Port| {
            self.device.as_ref().is_none_or(|name| *name == port.device)
                && self.port.is_none_or(|number| number == port.number)
        };
        let named: Vec<_> = all.iter().filter(is_named).collect();
        ensure!(
            !named.is_empty(),
            InvalidArgument,
            "rdma.device and rdma.port match nothing; set them to one of {}",
            listed(all)
        );
        let active = named.iter().copied().filter(|port| port.is_active);
        ensure!(
            active.clone().next().is_some(),
            System,
            "{} is down; check the cable, and `ip link set up` or the subnet manager",
            listed(&named)
        );
        let gids = active.flat_map(|port| port.gids.iter().map(move |gid| (port, *gid)));
        let allowed =
            gids.clone().filter(|(_, gid)| self.gid_index.is_none_or(|index| index == gid.index));
        allowed.min_by_key(|(_, gid)| gid.preference(local)).ok_or_else(|| {
            match (self.gid_index, listed(gids.map(|(port, gid)| format!("{gid} on {port}")))) {
                (Some(index), known) if !known.is_empty() => error!(
                    InvalidArgument,
                    "there is no GID {index}; unset rdma.gid_index, or set it to one of {known}"
                ),
                _ => error!(
                    System,
                    "{} has no GID; give its network interface an IP address",
                    listed(&named)
                ),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{GidKind::*, *};

    fn port(device: &str, is_active: bool, gids: &[(&str, GidKind)]) -> Port {
        let gids = gids.iter().zip(0..).map(|((address, kind), index)| Gid {
            index,
            address: address.parse().unwrap(),
            kind: *kind,
        });
        Port { device: device.into(), number: 1, is_active, lid: 0, mtu: 5, gids: gids.collect() }
    }

    fn roce(device: &str, address: &str) -> Port {
        port(
            device,
            true,
            &[("fe80::1", RoceV1), ("fe80::1", RoceV2), (address, RoceV1), (address, RoceV2)],
        )
    }

    #[test]
    fn the_default_is_the_routable_gid_that_the_control_connection_used() {
        let mut ports = vec![
            port("mlx5_0", true, &[]),
            port("mlx5_1", false, &[("fe80::9", InfiniBand)]),
            roce("mlx5_2", "::ffff:10.0.0.2"),
            roce("mlx5_3", "::ffff:10.0.1.2"),
        ];
        let chosen = |ports: &[Port], local: &str| {
            let (port, gid) = Selection::default().choose(ports, local.parse().ok()).unwrap();
            format!("{} {}", port.device, gid.index)
        };
        assert_eq!(
            [chosen(&ports, "10.0.1.2"), chosen(&ports, "192.168.0.1")],
            ["mlx5_3 3", "mlx5_2 3"]
        );
        ports[1].is_active = true;
        assert_eq!(
            [chosen(&ports, "10.0.1.2"), chosen(&ports, "192.168.0.1")],
            ["mlx5_3 3", "mlx5_1 0"]
        );
    }
}
