//! A reliable queue pair: making, connecting and ending it.

use super::device::{created, done};
use super::hub::News;
use super::memory::explain;
use super::{Access, Endpoint, GidKind, Hub, OpenPort};
use crate::auth::Key;
use crate::error::Context;
use crate::{ErrorKind, Result, ensure};
use ibverbs_sys::{self as ffi, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
use std::io;
use std::sync::Arc;

/// For ever: a shared receive queue can run dry for a moment, and heartbeats find an end that has stopped.
const NOT_READY_RETRIES: u8 = 7;
/// 0.16 ms.
const NOT_READY_PAUSE: u8 = 8;
const MOST_READS: i32 = 16;

pub(super) struct QueuePair {
    pub raw: *mut ffi::ibv_qp,
    pub hub: Arc<Hub>,
    pub inline_bytes: usize,
    pub endpoint: Endpoint,
    place: OpenPort,
    /// Its ends, for errors.
    pub name: String,
}

// SAFETY: libibverbs allows a queue pair to be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// `inline_bytes` is a wish.
    pub fn new(
        hub: &Arc<Hub>,
        place: &OpenPort,
        [depth, inline_bytes]: [u32; 2],
        access: Access,
    ) -> Result<Self> {
        let OpenPort { device, port, gid, .. } = place;
        let refused =
            |cause| explain(format_args!("create a queue pair on {}", device.name), &cause);
        // A device does not report how much it takes inline, except by refusing more.
        let create = |max_inline_data| {
            let cap = ffi::ibv_qp_cap {
                max_send_wr: depth,
                max_send_sge: 1,
                max_inline_data,
                ..Default::default()
            };
            let mut wish = ffi::ibv_qp_init_attr {
                send_cq: hub.completions,
                recv_cq: hub.completions,
                srq: hub.receives,
                cap,
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the domain and the queues are live.
            created(unsafe { ffi::ibv_create_qp(hub.domain.raw, &mut wish) })
                .map(|raw| (raw, max_inline_data as usize))
        };
        let first_packet = bytemuck::cast::<_, [u32; 4]>(Key::random()?)[0] & 0xff_ffff;
        let (raw, inline_bytes) =
            create(inline_bytes).or_else(|_| create(64)).or_else(|_| create(0)).map_err(refused)?;
        let endpoint = Endpoint {
            gid: gid.address,
            kind: gid.kind,
            lid: place.lid,
            // SAFETY: it has just been created.
            queue_pair: unsafe { (*raw).qp_num },
            first_packet,
            mtu: place.mtu,
            reads_served: device.limits.max_qp_rd_atom.clamp(1, MOST_READS) as u8,
            credits: hub.capacity.receives,
            needs_global_header: place.needs_global_header,
        };
        let (hub, name) = (hub.clone(), format!("{port}, GID {gid}"));
        let pair = Self { raw, hub, inline_bytes, endpoint, place: place.clone(), name };
        pair.hub.admit(endpoint.queue_pair, depth)?;
        let attributes = ffi::ibv_qp_attr {
            port_num: port.number,
            pkey_index: place.partition_index,
            qp_access_flags: access.flags(),
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(State::IBV_QPS_INIT, attributes, mask).map_err(refused)?;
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
        let (own, address) = (self.endpoint, theirs.gid.to_canonical());
        let OpenPort { device, port, gid, settings, .. } = &self.place;
        let unreachable = format!(
            "{} cannot reach {address} ({}); check rdma.device and rdma.gid_index at both ends",
            self.name, theirs.kind
        );
        ensure!(
            own.kind == theirs.kind && own.gid.to_canonical().is_ipv4() == address.is_ipv4(),
            InvalidArgument,
            "{unreachable}"
        );
        // Within an InfiniBand subnet the LID is the address, unless ports share one.
        let is_global = own.kind != GidKind::InfiniBand
            || own.gid.octets()[..8] != theirs.gid.octets()[..8]
            || own.needs_global_header
            || theirs.needs_global_header;
        let grh = ffi::ibv_global_route {
            dgid: ffi::ibv_gid { raw: theirs.gid.octets() },
            sgid_index: gid.index,
            hop_limit: 64,
            traffic_class: settings.traffic_class,
            ..Default::default()
        };
        let reads =
            theirs.reads_served.min(device.limits.max_qp_init_rd_atom.min(MOST_READS) as u8).max(1);
        let attributes = ffi::ibv_qp_attr {
            ah_attr: ffi::ibv_ah_attr {
                grh,
                dlid: theirs.lid,
                is_global: is_global.into(),
                port_num: port.number,
                sl: settings.service_level,
                ..Default::default()
            },
            path_mtu: own.mtu.min(theirs.mtu).max(1),
            dest_qp_num: theirs.queue_pair,
            rq_psn: theirs.first_packet,
            max_dest_rd_atomic: own.reads_served,
            min_rnr_timer: NOT_READY_PAUSE,
            sq_psn: own.first_packet,
            timeout: settings.timer_exponent(),
            retry_cnt: settings.retries,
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
        self.name = format!("between {} and {address}", self.name);
        Ok(reads)
    }

    /// Once this returns, the device makes no further access for this connection. It gives what had still arrived.
    pub fn end(&mut self) -> News {
        if self.raw.is_null() || !self.place.device.is_ours() {
            return News::default();
        }
        let _ = self.enter(State::IBV_QPS_ERR, Default::default(), Mask(0));
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: it is ours alone, and every event that was taken has been acknowledged.
        self.hub.dismiss(self.endpoint.queue_pair, || _ = unsafe { ffi::ibv_destroy_qp(raw) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.end();
    }
}
