//! Turns a control connection whose ends trust each other into a verbs link.

use super::Agent;
use super::channel::Channel;
use crate::settings::Settings;
use crate::wire::ShardId;
use crate::{fabric, host};
use dpucoll_common::control::{Reply, Request};
use dpucoll_common::memory::Mapping;
use dpucoll_common::rdma::{
    self, Access, Connection, Device, Domain, Endpoint, Registry, Remote, Shape,
};
use dpucoll_common::{Result, ensure, lock};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// By device, by shard, so that none waits for another, and by whether other agents may read through it. Hosts' connections are in a domain
/// of their own, in which no memory can be reached from outside.
#[derive(Default)]
pub struct Registries(Mutex<HashMap<(String, ShardId, bool), Arc<Registry>>>);

/// Finds at the start what would otherwise fail the first job.
pub fn check(settings: &Settings) -> Result<()> {
    let ports = rdma::survey()?;
    let (port, _) = settings.rdma.choose(&ports, None)?;
    let pool = Mapping::anonymous(settings.engine.pool_size)?;
    pool.prefer_huge_pages();
    Domain::new(Device::open(&port.device)?)?.register_mapping(&pool, Access::Nothing).map(drop)
}

fn queue_pair<T>(
    agent: &Agent,
    channel: &Channel,
    (shape, shard): (Shape, ShardId),
) -> Result<(Connection<T>, Arc<Registry>)> {
    let ports = rdma::survey()?;
    let place = agent.settings.rdma.choose(&ports, channel.local_address())?;
    let (key, registries) = (
        (place.0.device.clone(), shard, shape.access != Access::Nothing),
        &mut *lock(&agent.registries.0),
    );
    let registry = registries
        .get(&key)
        .cloned()
        .map_or_else(|| Registry::new(Device::open(&key.0)?, shape.access), Ok)?;
    registries.insert(key, registry.clone());
    Ok((Connection::new(&registry.domain, place, shape)?, registry))
}

pub async fn host_link(
    agent: &Agent,
    channel: &Channel,
    theirs: Endpoint,
    board: Remote,
) -> Result<Box<dyn host::HostLink + Send>> {
    let (mut pair, registry) = queue_pair(agent, channel, (host::VerbsLink::SHAPE, ShardId::MAIN))?;
    pair.connect(&theirs)?;
    channel.send(&Reply::OpenedRemote { endpoint: pair.endpoint() }, &[]).await?;
    ensure!(
        matches!(channel.receive().await?, Request::Ready),
        Protocol,
        "expected the host to be ready"
    );
    Ok(Box::new(host::VerbsLink::new(pair, registry, board, agent.metrics.rdma("host"))))
}

/// Each step's outcome goes to the other end, so that both can name a failure.
pub async fn fabric_link(
    agent: &Agent,
    channel: Channel,
    shard: ShardId,
) -> Result<Box<dyn fabric::Link + Send>> {
    let made = queue_pair(agent, &channel, (fabric::VerbsLink::SHAPE, shard));
    channel.send(&made.as_ref().map(|(pair, _)| pair.endpoint()), &[]).await?;
    let (mut pair, registry) = made?;
    let connected = pair.connect(&channel.receive::<Result<Endpoint>>().await??);
    channel.send(&connected, &[]).await?;
    connected.and(channel.receive::<Result<()>>().await?)?;
    Ok(Box::new(fabric::VerbsLink::new(
        pair,
        registry,
        channel.into_socket(),
        agent.metrics.rdma("fabric"),
    )))
}
