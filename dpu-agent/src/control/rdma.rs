//! Turns a control connection whose ends trust each other into a verbs link.

use super::Agent;
use super::cards::Cards;
use super::channel::Channel;
use crate::wire::ShardId;
use crate::{fabric, host};
use dpucoll_common::auth::Role;
use dpucoll_common::control::{RemoteEnds, Reply, Request};
use dpucoll_common::rdma::{Bond, Endpoint, Endpoints, Gid, Hub, OpenPort, Queues, Route, Way};
use dpucoll_common::{Error, Result, ensure, error};
use std::sync::{Arc, OnceLock};

fn cards(agent: &Agent) -> Result<&Cards> {
    agent.cards.as_deref().ok_or_else(|| error!(Protocol, "this agent does not use RDMA"))
}

/// The ports that lead to those GIDs.
fn places(
    agent: &Agent,
    channel: &Channel,
    theirs: [&[Gid]; 2],
) -> Result<(OpenPort, Option<OpenPort>)> {
    let first = cards(agent)?.first(Route { local: channel.local_address(), theirs: theirs[0] })?;
    let second = if theirs[1].is_empty() { None } else { cards(agent)?.second(&first, theirs[1]) };
    Ok((first, second))
}

fn places_for(
    agent: &Agent,
    channel: &Channel,
    (first, second): Endpoints,
) -> Result<(OpenPort, Option<OpenPort>)> {
    places(agent, channel, [&[first.as_gid()], second.as_ref().map(Endpoint::as_gid).as_slice()])
}

/// With where a fault that ends it will appear.
pub async fn host_link(
    agent: &Agent,
    channel: &Channel,
    theirs: RemoteEnds,
) -> Result<(Box<dyn host::HostLink + Send>, Arc<OnceLock<Error>>)> {
    let (first, second) = places_for(agent, channel, theirs.main)?;
    let way = |place: OpenPort| {
        let registry = cards(agent)?.registry(&place, None)?;
        let hub =
            Hub::new(registry.domain.clone(), host::VerbsLink::CAPACITY, ShardId::MAIN.0.into())?;
        Ok::<_, Error>(Way { place, queues: Arc::new(Queues { hub, registry }) })
    };
    let (first, second) = (way(first)?, second.and_then(|place| way(place).ok()));
    let (counters, mut fault) = (agent.metrics.rdma("host"), first.place.device.fault.clone());
    let mover = |(shard, theirs)| {
        host::VerbsMover::new(&first, ShardId(shard), theirs, agent.metrics.rdma("host-shards"))
    };
    let movers =
        (1..=agent.settings.shards()).zip(&theirs.shards).map(mover).collect::<Result<Vec<_>>>()?;
    let (mut bond, main) = Bond::new(first, second, host::VerbsLink::SHAPE, true)?;
    bond.connect(theirs.main)?;
    let shards = movers.iter().map(|(_, endpoint)| *endpoint).collect();
    channel.send(&Reply::OpenedRemote(Box::new(RemoteEnds { main, shards })), &[]).await?;
    ensure!(
        matches!(channel.receive().await?, Request::Ready),
        Protocol,
        "expected the host to be ready"
    );
    if bond.round_time().is_some() {
        channel.bear_silence();
        fault = Arc::default();
    }
    let link = host::VerbsLink::new(bond, movers.into_iter().map(|(mover, _)| mover), counters)?;
    Ok((Box::new(link), fault))
}

/// The callee offers its ports, the caller chooses, and the callee matches that choice. Each step's outcome goes
/// to the other end, so that both can name a failure.
pub async fn fabric_link(
    agent: &Agent,
    channel: Channel,
    shard: ShardId,
    role: Role,
) -> Result<Box<dyn fabric::Link + Send>> {
    let (places, chosen) = if let Role::Caller = role {
        let offered: Vec<Gid> = channel.receive().await?;
        let spare = if offered.len() > 1 { &offered[..] } else { &[] };
        (places(agent, &channel, [&offered, spare]), None)
    } else {
        channel.send(&cards(agent)?.gids(), &[]).await?;
        let theirs = channel.receive::<Result<Endpoints>>().await??;
        (places_for(agent, &channel, theirs), Some(theirs))
    };
    let way = |place: OpenPort| {
        Ok::<_, Error>(Way { queues: cards(agent)?.queues(&place, shard)?, place })
    };
    let made = places.and_then(|(first, second)| {
        let second = second.and_then(|place| way(place).ok());
        Bond::new(way(first)?, second, fabric::VerbsLink::SHAPE, chosen.is_none())
    });
    channel.send(&made.as_ref().map(|(_, own)| own), &[]).await?;
    let mut bond = made?.0;
    let connected = bond.connect(match chosen {
        Some(chosen) => chosen,
        None => channel.receive::<Result<Endpoints>>().await??,
    });
    channel.send(&connected, &[]).await?;
    connected.and(channel.receive::<Result<()>>().await?)?;
    Ok(Box::new(fabric::VerbsLink::new(bond, channel.into_line(), agent.metrics.rdma("fabric"))))
}
