//! The client protocol's views of nodes' labels and attributes.

use super::NodeId;

messages! {
    /// Labels, or hosts.
    Names {
        1 items: Vec<String> [string, repeated],
    }
    LabelsByNode {
        1 items: Vec<LabelsOfNode> [message, repeated],
    }
    LabelsOfNode {
        1 node: NodeId [message, required],
        2 labels: Vec<String> [string, repeated],
    }
    NodesByLabel {
        1 items: Vec<NodesOfLabel> [message, repeated],
    }
    NodesOfLabel {
        1 label: String [string, required],
        2 nodes: Vec<NodeId> [message, repeated],
    }
    AttributeKeys {
        1 items: Vec<AttributeKey> [message, repeated],
    }
    AttributeKey {
        1 prefix: String [string, required],
        2 name: String [string, required],
    }
    /// With no values, it is also a list of the kinds of attribute.
    Attributes {
        1 items: Vec<Attribute> [message, repeated],
    }
    Attribute {
        1 key: AttributeKey [message, required],
        2 kind: i32 [int32, required],
        3 value: Option<String> [string, optional],
    }
    AttributesByHost {
        1 items: Vec<AttributesOfHost> [message, repeated],
    }
    AttributesOfHost {
        1 host: String [string, required],
        2 attributes: Vec<Attribute> [message, repeated],
    }
    HostsByAttribute {
        1 items: Vec<HostsOfAttribute> [message, repeated],
    }
    HostsOfAttribute {
        1 key: AttributeKey [message, required],
        2 hosts: Vec<super::TextEntry> [message, repeated],
    }
}
