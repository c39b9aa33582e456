//! What the fuzz targets check alike.

use creel_common::resources::Offer;

/// An offer that a node accepts must reach the resource manager unchanged, and be accepted there.
pub fn assert_can_be_sent(offer: &Offer) {
    let sent = serde_json::to_string(offer).expect("JSON");
    let received: Offer = serde_json::from_str(&sent).expect("its own JSON");
    assert_eq!(received, *offer);
    received.validate().expect("a valid offer");
}
