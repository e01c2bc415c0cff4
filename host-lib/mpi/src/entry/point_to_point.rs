//! Sends and receives, which this layer only times for its report.

use crate::choice::profile;

macro_rules! timed {
    ($($name:literal $arguments:tt)*) => {$(
        wrap!($name, $arguments if profile::is_on(), |host| profile::time_point_to_point(host));
    )*};
}

timed! {
    "Send" (from, n, s, peer, tag, communicator)
    "Ssend" (from, n, s, peer, tag, communicator)
    "Rsend" (from, n, s, peer, tag, communicator)
    "Bsend" (from, n, s, peer, tag, communicator)
    "Isend" (from, n, s, peer, tag, communicator, request)
    "Issend" (from, n, s, peer, tag, communicator, request)
    "Recv" (to, m, r, peer, tag, communicator, status)
    "Irecv" (to, m, r, peer, tag, communicator, request)
    "Mrecv" (to, m, r, message, status)
    "Sendrecv" (from, n, s, target, send_tag, to, m, r, source, tag, communicator, status)
    "Sendrecv_replace" (to, m, r, target, send_tag, source, tag, communicator, status)
    "Probe" (peer, tag, communicator, status)
    "Iprobe" (peer, tag, communicator, flag, status)
    "Mprobe" (peer, tag, communicator, message, status)
}
