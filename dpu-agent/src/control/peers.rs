//! Connecting to other agents. Each side proves the cluster's secret or, without one, a team's token.

use super::channel::Channel;
use super::elders::{Addressee, Introduced};
use super::latency;
use super::listeners::Caller;
use super::{Agent, HANDSHAKE_WITHIN};
use crate::driver::Command;
use crate::fabric::{Claim, Dial, Directory, Link, Linked, TcpLink, Wish};
use crate::protocol::Expectation;
use crate::settings;
use crate::wire::{Answer, Hello, Peer, ShardId, TeamKey, Transport, VERSIONS};
use dpucoll_common::auth::{Key, Role};
use dpucoll_common::control::Versions;
use dpucoll_common::error::Context;
use dpucoll_common::rounds::Latency;
use dpucoll_common::team::check_address;
use dpucoll_common::tls::Side;
use dpucoll_common::{Error, ErrorKind, Result, ensure, error, lock};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio::time::timeout;

struct Terms {
    /// The other end's `fabric.timeout`.
    timeout: Duration,
    version: u32,
    latency: Latency,
}

/// How one call went, short of an error that trying again would not mend.
enum Attempt {
    Connected(Box<dyn Link + Send>, Terms),
    NotYet,
    Crossed,
    Unreachable(Error),
}

pub async fn dial(agent: Arc<Agent>, dial: Dial) {
    let mut wishes = BTreeMap::new();
    if let Err(cause) = keep_calling(&agent, &dial, &mut wishes).await {
        agent.driver.tell(Command::Unreachable(dial, wishes.into_keys().collect(), cause));
    }
}

/// An error holds for the teams that it leaves in `wishes`.
async fn keep_calling(
    agent: &Agent,
    dial: &Dial,
    wishes: &mut BTreeMap<TeamKey, Wish>,
) -> Result<()> {
    let (started, settings) = (Instant::now(), &agent.settings);
    let end = (dial.peer.clone(), dial.shard);
    while !agent.directory.is_established(&end) {
        let mut attempt = Attempt::Crossed;
        wishes.clone_from(&lock(&dial.wishes));
        if wishes.is_empty() {
            break;
        } else if let Some(claim) = agent.directory.claim_to_call(&end) {
            let silent = error!(
                NodeLost,
                "it does not answer; check its fabric.listen and fabric.advertise"
            );
            for (credential, _) in wishes.values() {
                let answer = timeout(settings.fabric.timeout, call(agent, &end, credential)).await;
                attempt = match answer.unwrap_or(Err(silent.clone())) {
                    Err(cause) if cause.kind() == ErrorKind::NodeLost => {
                        Attempt::Unreachable(cause)
                    }
                    other => other?,
                };
                if !matches!(attempt, Attempt::NotYet) {
                    break;
                }
            }
            if let Attempt::Connected(link, terms) = attempt {
                hand_over(agent, claim, link, terms);
                continue;
            }
        }
        // Silence answers every team, or a stream of new ones would keep the first waiting.
        if let Attempt::Unreachable(_) = attempt {
            wishes.clone_from(&lock(&dial.wishes));
        }
        let expectation = wishes.values().map(|wish| wish.1).max().unwrap_or(Expectation::Member);
        let (cause, patience) = match attempt {
            Attempt::Unreachable(cause) => (
                cause,
                if expectation == Expectation::Starting {
                    settings.limits.join_timeout
                } else {
                    Duration::ZERO
                },
            ),
            Attempt::NotYet if expectation == Expectation::Member => {
                (error!(NodeLost, "its ranks have left the team"), Duration::ZERO)
            }
            Attempt::NotYet => (
                error!(Denied, "no rank there has joined a team with this id"),
                settings.limits.join_timeout,
            ),
            _ => (
                error!(NodeLost, "it still holds another connection from this address"),
                2 * settings.fabric.timeout,
            ),
        };
        if started.elapsed() >= patience {
            return Err(cause);
        }
        tokio::time::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(250)),
        )
        .await;
    }
    Ok(())
}

async fn call(agent: &Agent, (peer, shard): &(Peer, ShardId), credential: &Key) -> Result<Attempt> {
    let connect = async {
        let stream = TcpStream::connect(&**peer).await?;
        stream.set_nodelay(true)?;
        Channel::new(stream.into_std()?)
    };
    let channel = connect.await.map_err(|error| error!(NodeLost, "{error}"))?;
    let (settings, nonce) = (&agent.settings.fabric, Key::random()?);
    let secret = settings.secret.as_ref().map_or(&credential.0[..], |secret| secret.0.as_bytes());
    let fingerprint = settings.secret.is_none().then(|| Directory::fingerprint(credential));
    let hello = Hello {
        versions: VERSIONS,
        nonce,
        from: agent.address.clone(),
        to: peer.clone(),
        is_to_aggregator: settings.aggregator.as_deref() == Some(peer),
        shard: *shard,
        transport: settings.transport,
        tls: agent.settings.tls,
        timeout: settings.timeout,
        fingerprint,
    };
    channel.send(&hello, &[]).await?;

    let put_off = |answer| match answer {
        Answer::NotYet => Ok(Attempt::NotYet),
        Answer::Crossed => Ok(Attempt::Crossed),
        Answer::Refused(error) => Err(error),
        _ => Err(error!(Denied, "it did not prove that it holds the secret")),
    };
    let (theirs, version) = match channel.receive().await? {
        Answer::Challenge { nonce, version } => (nonce, version),
        other => return put_off(other),
    };
    VERSIONS.agree(Versions { oldest: version, newest: version })?;
    let session = channel.encrypt(hello.tls.then_some(Side::Client)).await?;
    let handshake = hello.handshake(theirs, version, &session, secret);
    channel.send(&handshake.prove(Role::Caller), &[]).await?;
    match channel.receive().await? {
        Answer::Accepted(proof, timeout) if handshake.accepts(Role::Callee, &proof) => {
            let terms = Terms { timeout, version, latency: latency::of(settings, &channel) };
            Ok(Attempt::Connected(link(agent, channel, *shard, Role::Caller).await?, terms))
        }
        other => put_off(other),
    }
}

pub async fn answer(agent: Arc<Agent>, channel: Channel, _: Caller) {
    match timeout(HANDSHAKE_WITHIN, channel.receive::<Hello>()).await {
        Ok(Ok(hello)) => greeted(agent, channel, hello).await,
        _ => tracing::debug!("a caller sent no greeting"),
    }
}

pub async fn greeted(agent: Arc<Agent>, channel: Channel, hello: Hello) {
    let converse = async {
        let token = hello.fingerprint.and_then(|known| Some(*agent.directory.credential(&known)?));
        let caller = Introduced { hello, token };
        let admitted = match agent.elders.pass_peer(&agent.address, &channel, &caller).await {
            Addressee::Elder => return Ok(()),
            Addressee::Coming => Ok(Err(Answer::Crossed)),
            Addressee::Own => admit(&agent, &channel, caller.hello).await,
        };
        match admitted {
            Ok(Ok((claim, terms))) => {
                let link = link(&agent, channel, claim.end().1, Role::Callee).await?;
                hand_over(&agent, claim, link, terms)
            }
            Ok(Err(later)) => channel.send(&later, &[]).await?,
            Err(error) if error.kind() == ErrorKind::NodeLost => {}
            Err(error) => {
                tracing::warn!(error = ?error.to_string(), "peer refused");
                agent.metrics.count_error(error.kind());
                channel.send(&Answer::Refused(error), &[]).await?;
            }
        }
        Ok::<_, Error>(())
    };
    if let Ok(Err(error)) = timeout(HANDSHAKE_WITHIN, converse).await {
        tracing::warn!(error = ?error.to_string(), "cannot connect a peer");
    }
}

/// The inner error is an answer that tells the caller to try again.
async fn admit(
    agent: &Agent,
    channel: &Channel,
    hello: Hello,
) -> Result<Result<(Claim, Terms), Answer>> {
    let settings = &agent.settings.fabric;
    let version = VERSIONS.agree(hello.versions)?;
    check_address(&hello.from)?;
    let is_aggregator = agent.settings.role == settings::Role::Aggregator;
    let secret = match (&settings.secret, hello.fingerprint) {
        (Some(secret), None) => secret.0.as_bytes().to_vec(),
        // An aggregator is in no team. Without a secret it listens only on loopback.
        (None, Some(_)) if is_aggregator => Key::default().0.to_vec(),
        (None, Some(fingerprint)) => match agent.directory.credential(&fingerprint) {
            Some(token) => token.0.to_vec(),
            None => return Ok(Err(Answer::NotYet)),
        },
        _ => return Err(error!(Denied, "fabric.secret is set on only one of the two agents")),
    };
    ensure!(
        hello.tls == agent.settings.tls,
        InvalidArgument,
        "`tls` is set on only one of the two agents"
    );
    let nonce = Key::random()?;
    channel.send(&Answer::Challenge { nonce, version }, &[]).await?;
    let session = channel.encrypt(hello.tls.then_some(Side::Server)).await?;
    let handshake = hello.handshake(nonce, version, &session, &secret);
    ensure!(
        handshake.accepts(Role::Caller, &channel.receive().await?),
        Denied,
        "the two agents' fabric.secret differ, or the greeting was changed on its way"
    );
    ensure!(
        hello.transport == settings.transport,
        InvalidArgument,
        "the two agents' fabric.transport differ"
    );
    let own = &agent.address;
    ensure!(
        hello.to == *own || (is_aggregator && hello.is_to_aggregator),
        InvalidArgument,
        "it must be named as it advertises itself, {own} (fabric.advertise)"
    );
    ensure!(hello.from != *own, InvalidArgument, "both agents advertise {own} (fabric.advertise)");
    ensure!(hello.shard.0 <= ShardId::MOST, Protocol, "there is no shard {}", hello.shard.0);
    let Some(claim) = agent.directory.claim_to_answer(&(hello.from.clone(), hello.shard), own)
    else {
        return Ok(Err(Answer::Crossed));
    };
    channel.send(&Answer::Accepted(handshake.prove(Role::Callee), settings.timeout), &[]).await?;
    Ok(Ok((
        claim,
        Terms { timeout: hello.timeout, version, latency: latency::of(settings, channel) },
    )))
}

/// Turns a connection whose ends trust each other into a link.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
async fn link(
    agent: &Agent,
    channel: Channel,
    shard: ShardId,
    role: Role,
) -> Result<Box<dyn Link + Send>> {
    match agent.settings.fabric.transport {
        #[cfg(feature = "verbs")]
        Transport::Verbs => super::rdma::fabric_link(agent, channel, shard, role).await,
        #[cfg(not(feature = "verbs"))]
        Transport::Verbs => Err(dpucoll_common::rdma::not_built()),
        Transport::Tcp => {
            let link: io::Result<_> = TcpLink::new(channel.into_line());
            Ok(Box::new(link.or_fail(ErrorKind::System, "cannot set up a connection")?))
        }
    }
}

fn hand_over(agent: &Agent, claim: Claim, link: Box<dyn Link + Send>, terms: Terms) {
    let Terms { timeout, version, latency } = terms;
    if claim.establish() {
        let (peer, shard) = claim.end().clone();
        let terms = Linked { peer, timeout, version, latency, claim: Box::new(claim) };
        agent.driver.tell(Command::Linked(shard, link, terms));
    }
}
