//! Turns a control connection whose ends trust each other into a verbs link.

use super::Agent;
use super::cards::Cards;
use super::channel::Channel;
use crate::fabric::{self, Rail};
use crate::host;
use crate::wire::ShardId;
use dpucoll_common::auth::Role;
use dpucoll_common::control::{Reply, Request};
use dpucoll_common::rdma::{Connection, Endpoint, Gid, Hub, Place, Route};
use dpucoll_common::{Error, Result, ensure, error};
use std::sync::{Arc, OnceLock};

/// A first rail's, and perhaps a second's.
type Endpoints = (Endpoint, Option<Endpoint>);

fn cards(agent: &Agent) -> Result<&Cards> {
    agent.cards.as_deref().ok_or_else(|| error!(Protocol, "this agent does not use RDMA"))
}

/// With where its device's fault will appear.
pub async fn host_link(
    agent: &Agent,
    channel: &Channel,
    theirs: Endpoint,
) -> Result<(Box<dyn host::HostLink + Send>, Arc<OnceLock<Error>>)> {
    let route = Route { local: channel.local_address(), theirs: &[theirs.as_gid()] };
    let place = cards(agent)?.first(route)?;
    let registry = cards(agent)?.registry(&place, None)?;
    let hub = Hub::new(registry.domain.clone(), host::VerbsLink::CAPACITY)?;
    let mut pair = Connection::new(&hub, &place, host::VerbsLink::SHAPE)?;
    pair.connect(&theirs)?;
    channel.send(&Reply::OpenedRemote { endpoint: pair.endpoint() }, &[]).await?;
    ensure!(
        matches!(channel.receive().await?, Request::Ready),
        Protocol,
        "expected the host to be ready"
    );
    let link = host::VerbsLink::new(pair, registry, agent.metrics.rdma("host"));
    Ok((Box::new(link), place.device.fault.clone()))
}

/// `theirs` are the GIDs that each rail may lead to.
fn rails(
    agent: &Agent,
    channel: &Channel,
    shard: ShardId,
    theirs: [&[Gid]; 2],
) -> Result<(Rail, Option<Rail>)> {
    let cards = cards(agent)?;
    let rail = |place: &Place| {
        let port = cards.port(place, shard)?;
        Ok(Rail { pair: Connection::new(&port.hub, place, fabric::VerbsLink::SHAPE)?, port })
    };
    let first = cards.first(Route { local: channel.local_address(), theirs: theirs[0] })?;
    let second = cards.second(&first, theirs[1]).filter(|_| !theirs[1].is_empty());
    Ok((rail(&first)?, second.and_then(|place| rail(&place).ok())))
}

/// The callee offers its ports, the caller chooses, and the callee matches that choice. Each step's outcome goes
/// to the other end, so that both can name a failure.
pub async fn fabric_link(
    agent: &Agent,
    channel: Channel,
    (shard, role): (ShardId, Role),
) -> Result<Box<dyn fabric::Link + Send>> {
    let (made, chosen) = if let Role::Caller = role {
        let offered: Vec<Gid> = channel.receive().await?;
        let spare = if offered.len() > 1 { &offered[..] } else { &[] };
        (rails(agent, &channel, shard, [&offered, spare]), None)
    } else {
        channel.send(&cards(agent)?.gids(), &[]).await?;
        let (first, second) = channel.receive::<Result<Endpoints>>().await??;
        let spare = second.map(|second| second.as_gid());
        (
            rails(agent, &channel, shard, [&[first.as_gid()], spare.as_slice()]),
            Some((first, second)),
        )
    };
    let endpoint = |rail: &Rail| rail.pair.endpoint();
    let own = made.as_ref().map(|(first, second)| (endpoint(first), second.as_ref().map(endpoint)));
    channel.send(&own, &[]).await?;
    let (mut first, second) = made?;
    let theirs = match chosen {
        Some(chosen) => chosen,
        None => channel.receive::<Result<Endpoints>>().await??,
    };
    let second = second
        .zip(theirs.1)
        .and_then(|(mut rail, theirs)| rail.pair.connect(&theirs).ok().map(|()| rail));
    let connected = first.pair.connect(&theirs.0).map(|()| second.is_some());
    channel.send(&connected, &[]).await?;
    let has_second = connected.and(channel.receive::<Result<bool>>().await?)?;
    let (second, counters) = (second.filter(|_| has_second), agent.metrics.rdma("fabric"));
    Ok(Box::new(fabric::VerbsLink::new(first, second, channel.into_line(), counters)))
}
