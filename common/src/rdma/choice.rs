//! Chooses among a machine's ports and their GIDs.

use super::{Gid, GidKind, Port, Settings};
use crate::{Result, ensure, error};
use std::net::IpAddr;

pub type Candidate<'a> = (&'a Port, Gid);

/// What is known of the way to the other end.
#[derive(Clone, Copy, Default)]
pub struct Route<'a> {
    /// This end's address in the control connection, which therefore has a route.
    pub local: Option<IpAddr>,
    pub theirs: &'a [Gid],
}

impl Route<'_> {
    /// Lower is better.
    fn preference(&self, gid: &Gid) -> (bool, bool, u8) {
        let address = gid.address.to_canonical();
        let is_control = gid.kind == GidKind::RoceV2
            && Some(address) == self.local.map(|local| local.to_canonical());
        let kind = match gid.kind {
            GidKind::InfiniBand => 0,
            GidKind::RoceV2 if address.is_ipv4() => 1,
            GidKind::RoceV2 if !gid.address.is_unicast_link_local() => 2,
            GidKind::RoceV2 => 3,
            GidKind::RoceV1 => 4,
        };
        (!is_control, !self.reaches(gid), kind)
    }

    fn reaches(&self, gid: &Gid) -> bool {
        self.theirs.iter().any(|theirs| gid.shares_subnet(theirs))
    }
}

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Settings {
    /// Each usable port with its best GID, the best first. There is at least one.
    pub fn candidates<'a>(&self, all: &'a [Port], route: Route<'_>) -> Result<Vec<Candidate<'a>>> {
        ensure!(
            !all.is_empty(),
            System,
            "there is no RDMA device; load its driver, install ibverbs-providers, and in a container pass /dev/infiniband"
        );
        let names = self.device_names();
        let place_in_list = |port: &Port| names.iter().position(|name| *name == port.device);
        let is_named = |port: &&Port| {
            (names.is_empty() || place_in_list(port).is_some())
                && self.port.is_none_or(|number| number == port.number)
        };
        let named: Vec<_> = all.iter().filter(is_named).collect();
        ensure!(
            !named.is_empty(),
            InvalidArgument,
            "rdma.device and rdma.port match nothing; set them to one of {}",
            listed(all)
        );
        let active: Vec<_> = named.iter().copied().filter(|port| port.is_active).collect();
        ensure!(
            !active.is_empty(),
            System,
            "{} is down; check the cable, and `ip link set up` or the subnet manager",
            listed(&named)
        );
        let best = |port: &&'a Port| {
            let gids = port.gids.iter().filter(|gid| self.gid_index.is_none_or(|n| n == gid.index));
            Some((*port, *gids.min_by_key(|gid| route.preference(gid))?))
        };
        let mut found: Vec<_> = active.iter().filter_map(best).collect();
        found
            .sort_by_key(|(port, gid)| (route.preference(gid), place_in_list(port), !port.is_near));
        let gids = active
            .iter()
            .flat_map(|port| port.gids.iter().map(move |gid| format!("{gid} on {port}")));
        match (self.gid_index, listed(gids)) {
            _ if !found.is_empty() => Ok(found),
            (Some(index), known) if !known.is_empty() => Err(error!(
                InvalidArgument,
                "there is no GID {index}; unset rdma.gid_index, or set it to one of {known}"
            )),
            _ => Err(error!(
                System,
                "{} has no GID; give its network interface an IP address",
                listed(&named)
            )),
        }
    }

    /// A port to use beside `first`. Unless the operator has listed it, it must be as fast, and in a subnet that
    /// the other end has too: a slow port would hold up the chunks behind its own.
    pub fn second<'a>(
        &self,
        all: &'a [Port],
        first: &Port,
        theirs: &[Gid],
    ) -> Option<Candidate<'a>> {
        let (route, is_listed) = (Route { local: None, theirs }, self.device_names().len() > 1);
        self.candidates(all, route).ok()?.into_iter().find(|(port, gid)| {
            (&port.device, port.number) != (&first.device, first.number)
                && (is_listed || (port.rate == first.rate && route.reaches(gid)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::ports::survey_under;
    use super::*;
    use std::path::Path;

    fn put(file: &Path, text: &str) {
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, format!("{text}\n")).unwrap();
    }

    /// Each card is its name, NUMA node, rate, and an InfiniBand GID or an IPv4 address. CPU 0 is on node 1.
    fn machine(cards: &[(&str, &str, &str, &str)]) -> Vec<Port> {
        let system = tempfile::tempdir().unwrap();
        put(&system.path().join("devices/system/node/node1/cpu0"), "");
        for (name, node, rate, address) in cards {
            let card = system.path().join("class/infiniband").join(name);
            let (port, is_roce) = (card.join("ports/1"), address.contains('.'));
            put(&card.join("node_type"), "1: CA");
            put(&card.join("device/numa_node"), node);
            put(&port.join("state"), if rate.is_empty() { "1: DOWN" } else { "4: ACTIVE" });
            put(&port.join("rate"), rate);
            put(&port.join("link_layer"), if is_roce { "Ethernet" } else { "InfiniBand" });
            let mapped = format!("::ffff:{address}");
            let gids = match is_roce {
                true => vec!["fe80::1", "fe80::1", &mapped, &mapped, "::"],
                false => vec![address, "fe80::"],
            };
            for (index, gid) in gids.into_iter().enumerate() {
                put(&port.join(format!("gids/{index}")), gid);
                let kind = ["IB/RoCE v1", "RoCE v2"][index % 2];
                put(&port.join(format!("gid_attrs/types/{index}")), kind);
            }
        }
        survey_under(system.path(), 0)
    }

    fn offered(ports: &[Port]) -> Vec<Gid> {
        let all = Settings::default().candidates(ports, Route::default()).unwrap();
        all.into_iter().map(|(_, gid)| gid).collect()
    }

    fn chosen(ports: &[Port], local: &str, theirs: &[Gid]) -> String {
        let route = Route { local: local.parse().ok(), theirs };
        let (port, gid) = Settings::default().candidates(ports, route).unwrap()[0];
        format!("{} {}", port.device, gid.index)
    }

    #[test]
    fn the_default_is_the_routable_gid_that_the_control_connection_used() {
        let ports = machine(&[
            ("mlx5_1", "1", "", "fe80::9"),
            ("mlx5_2", "0", "200", "10.0.0.2"),
            ("mlx5_3", "0", "200", "10.0.1.2"),
        ]);
        assert_eq!(chosen(&ports, "10.0.1.2", &[]), "mlx5_3 3");
        assert_eq!(chosen(&ports, "192.168.0.1", &[]), "mlx5_2 3");
    }

    #[test]
    fn among_infiniband_cards_the_subnet_counts_first_and_then_the_numa_node() {
        let ports = machine(&[
            ("mlx5_0", "0", "400", "fec0:0:0:1::a"),
            ("mlx5_1", "0", "400", "fec0:0:0:2::b"),
            ("mlx5_2", "1", "400", "fec0:0:0:1::c"),
        ]);
        assert_eq!(ports[0].gids.len(), 1);
        for (theirs, ours) in [("fec0:0:0:1::d", "mlx5_2 0"), ("fec0:0:0:2::d", "mlx5_1 0")] {
            let theirs = offered(&machine(&[("mlx5_0", "0", "400", theirs)]));
            assert_eq!(chosen(&ports, "", &theirs), ours);
        }
    }

    #[test]
    fn a_second_port_is_as_fast_and_in_a_shared_subnet_unless_it_is_listed() {
        let theirs =
            offered(&machine(&[("a", "0", "200", "10.0.0.3"), ("b", "0", "200", "10.0.1.3")]));
        for (rate, address, listed, is_used) in [
            ("200", "10.0.1.2", None, true),
            ("25", "10.0.1.2", None, false),
            ("200", "10.9.1.2", None, false),
            ("25", "10.9.1.2", Some("a, b"), true),
            ("200", "10.0.1.2", Some("a"), false),
        ] {
            let ports = machine(&[("a", "0", "200", "10.0.0.2"), ("b", "0", rate, address)]);
            let settings = Settings { device: listed.map(Into::into), ..Settings::default() };
            assert_eq!(settings.second(&ports, &ports[0], &theirs).is_some(), is_used);
        }
    }
}
