//! A reliable queue pair with its own completion queue and channel: making, connecting and ending it.

use super::device::{created, done};
use super::memory::explain;
use super::{Access, Domain, Endpoint, Gid, GidKind, Port};
use crate::auth::Key;
use crate::error::Context;
use crate::{ErrorKind, Result, ensure};
use ibverbs_sys::{self as ffi, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

/// 4.096 µs × 2¹⁷ for each of seven tries, so a dead link is an error after about 4 s.
const ACK_TIMEOUT: u8 = 17;
/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// Credits mean that a receiver is always ready, so this only bounds what a broken one costs.
const NOT_READY_RETRIES: u8 = 6;
const MOST_READS: i32 = 16;

/// Becomes readable on the first completion after a connection has been armed.
pub struct Bell(*mut ffi::ibv_comp_channel, Arc<Domain>);

// SAFETY: libibverbs allows its objects to be used from any thread.
unsafe impl Send for Bell {}
// SAFETY: as above.
unsafe impl Sync for Bell {}
// SAFETY: as above.
unsafe impl Send for QueuePair {}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0).fd) }
    }
}

impl Bell {
    pub fn answer(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: a queue cannot be destroyed between an event and its acknowledgement.
        unsafe {
            while ffi::ibv_get_cq_event(self.0, &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        if self.1.device.is_ours() {
            // SAFETY: the channel's queue held it, and has gone.
            unsafe { ffi::ibv_destroy_comp_channel(self.0) };
        }
    }
}

pub(super) struct QueuePair {
    pub raw: *mut ffi::ibv_qp,
    pub completions: *mut ffi::ibv_cq,
    pub bell: Arc<Bell>,
    pub capacity: ffi::ibv_qp_cap,
    pub endpoint: Endpoint,
    port: (u8, Gid),
    /// This end's port and GID, for errors.
    pub place: String,
}

impl QueuePair {
    pub fn new(
        domain: &Arc<Domain>,
        (port, gid): (&Port, Gid),
        depth: u32,
        access: Access,
    ) -> Result<Self> {
        let (device, place) = (&domain.device, format!("{port}, GID {gid}"));
        let refused =
            |cause| explain(format_args!("create a queue pair on {}", device.name), &cause);
        let depth = depth.min(device.limits.max_qp_wr as u32).min(device.limits.max_cqe as u32 / 2);
        // SAFETY: the context is live.
        let bell = Arc::new(Bell(
            created(unsafe { ffi::ibv_create_comp_channel(device.context) }).map_err(refused)?,
            domain.clone(),
        ));
        rustix::io::ioctl_fionbio(&*bell, true)
            .or_fail(ErrorKind::System, "cannot set up a completion channel")?;
        // SAFETY: so is the channel.
        let completions = created(unsafe {
            ffi::ibv_create_cq(device.context, 2 * depth as i32, null_mut(), bell.0, 0)
        })
        .map_err(refused)?;
        let first_packet =
            bytemuck::cast::<_, [u32; 4]>(Key::random().unwrap_or_default())[0] & 0xff_ffff;
        let reads_served = device.limits.max_qp_rd_atom.clamp(1, MOST_READS) as u8;
        let endpoint = Endpoint {
            gid: gid.address,
            kind: gid.kind,
            lid: port.lid,
            queue_pair: 0,
            first_packet,
            mtu: port.mtu,
            reads_served,
            credits: depth,
        };
        let mut pair = Self {
            raw: null_mut(),
            completions,
            bell,
            capacity: Default::default(),
            endpoint,
            port: (port.number, gid),
            place,
        };

        // A device does not report how much it takes inline, except by refusing more.
        let mut create = |max_inline_data| {
            let cap = ffi::ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let mut wish = ffi::ibv_qp_init_attr {
                send_cq: completions,
                recv_cq: completions,
                cap,
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            pair.capacity = cap;
            // SAFETY: the domain and the queue are live.
            created(unsafe { ffi::ibv_create_qp(domain.raw, &mut wish) })
        };
        pair.raw = create(256).or_else(|_| create(64)).or_else(|_| create(0)).map_err(refused)?;
        // SAFETY: it has just been created.
        pair.endpoint.queue_pair = unsafe { (*pair.raw).qp_num };
        let attributes = ffi::ibv_qp_attr {
            port_num: port.number,
            qp_access_flags: access.flags(),
            ..Default::default()
        };
        pair.enter(
            State::IBV_QPS_INIT,
            attributes,
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
        )
        .map_err(refused)?;
        Ok(pair)
    }

    fn enter(
        &self,
        state: State::Type,
        mut attributes: ffi::ibv_qp_attr,
        mask: Mask,
    ) -> io::Result<()> {
        attributes.qp_state = state;
        // SAFETY: the queue pair is live.
        done(unsafe {
            ffi::ibv_modify_qp(self.raw, &mut attributes, (mask | Mask::IBV_QP_STATE).0 as i32)
        })
    }

    /// Returns how many reads this end may have outstanding.
    pub fn connect(&mut self, theirs: &Endpoint) -> Result<u8> {
        let (own, (port_num, gid), address) = (self.endpoint, self.port, theirs.gid.to_canonical());
        let unreachable = format!(
            "{} cannot reach {address} ({}); check rdma.device and rdma.gid_index at both ends",
            self.place, theirs.kind
        );
        ensure!(
            own.kind == theirs.kind && own.gid.to_canonical().is_ipv4() == address.is_ipv4(),
            InvalidArgument,
            "{unreachable}"
        );
        // Within an InfiniBand subnet the LID is the address.
        let is_global =
            own.kind != GidKind::InfiniBand || own.gid.octets()[..8] != theirs.gid.octets()[..8];
        let grh = ffi::ibv_global_route {
            dgid: ffi::ibv_gid { raw: theirs.gid.octets() },
            sgid_index: gid.index,
            hop_limit: 64,
            ..Default::default()
        };
        let reads = theirs
            .reads_served
            .min(self.bell.1.device.limits.max_qp_init_rd_atom.min(MOST_READS) as u8)
            .max(1);
        let attributes = ffi::ibv_qp_attr {
            ah_attr: ffi::ibv_ah_attr {
                grh,
                dlid: theirs.lid,
                is_global: is_global.into(),
                port_num,
                ..Default::default()
            },
            path_mtu: own.mtu.min(theirs.mtu).max(1),
            dest_qp_num: theirs.queue_pair,
            rq_psn: theirs.first_packet,
            max_dest_rd_atomic: own.reads_served,
            min_rnr_timer: 20,
            sq_psn: own.first_packet,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: reads,
            ..Default::default()
        };
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(State::IBV_QPS_RTR, attributes, to_receive)
            .and_then(|()| self.enter(State::IBV_QPS_RTS, attributes, to_send))
            .or_fail(ErrorKind::System, unreachable)?;
        self.place = format!("between {} and {address}", self.place);
        Ok(reads)
    }
}

impl Drop for QueuePair {
    /// Once this returns, the device makes no further access for this connection.
    fn drop(&mut self) {
        if self.bell.1.device.is_ours() {
            // SAFETY: both are ours alone, and every event that was taken has been acknowledged.
            unsafe {
                if !self.raw.is_null() {
                    ffi::ibv_destroy_qp(self.raw);
                }
                ffi::ibv_destroy_cq(self.completions);
            }
        }
    }
}
