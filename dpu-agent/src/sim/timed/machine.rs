//! What a node's agents compete for. Each resource serves what it is given in turn, at its rate.

use crate::schedule::Hardware;
use crate::sim::agenda::{Agenda, SECOND, Time};
use std::cell::Cell;
use std::rc::Rc;

pub fn time(seconds: f64) -> Time {
    (seconds * SECOND as f64) as Time
}

pub struct Resource {
    rate: f64,
    free_at: Cell<Time>,
}

impl Resource {
    pub fn new(rate: f64) -> Rc<Self> {
        Rc::new(Self { rate, free_at: Cell::new(0) })
    }
}

/// When the slowest of these will have carried the bytes.
pub fn carry(route: &[Rc<Resource>], bytes: u64, agenda: &Agenda) -> Time {
    let take = |resource: &Rc<Resource>| {
        let start = resource.free_at.get().max(agenda.now());
        resource.free_at.set(start + time(bytes as f64 / resource.rate));
        resource.free_at.get()
    };
    route.iter().map(take).max().unwrap_or(agenda.now())
}

/// A host and its card. Each pair is outwards, and then inwards.
pub struct Machine {
    link: [Rc<Resource>; 2],
    pcie: [Rc<Resource>; 2],
    host_memory: Rc<Resource>,
    card_memory: Rc<Resource>,
}

/// Where an agent's memory is.
#[derive(Clone)]
pub struct Site {
    pub machine: Rc<Machine>,
    pub is_on_card: bool,
}

impl Machine {
    pub fn new(hardware: &Hardware) -> Rc<Self> {
        Rc::new(Self {
            link: [hardware.link_rate; 2].map(Resource::new),
            pcie: [hardware.pcie_rate; 2].map(Resource::new),
            host_memory: Resource::new(hardware.host.memory_rate),
            card_memory: Resource::new(hardware.card.memory_rate),
        })
    }
}

impl Site {
    pub fn memory(&self) -> Rc<Resource> {
        if self.is_on_card { &self.machine.card_memory } else { &self.machine.host_memory }.clone()
    }

    pub fn route_to(&self, other: &Self) -> Vec<Rc<Resource>> {
        let is_remote = !Rc::ptr_eq(&self.machine, &other.machine);
        let half = |(way, site): (usize, &Self)| {
            let Machine { link, pcie, .. } = &*site.machine;
            let (link, pcie) =
                (is_remote.then_some(&link[way]), (!site.is_on_card).then_some(&pcie[way]));
            link.into_iter().chain(pcie).cloned().chain([site.memory()]).collect::<Vec<_>>()
        };
        [self, other].into_iter().enumerate().flat_map(half).collect()
    }
}
