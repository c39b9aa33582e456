//! The one call to a NameNode that the library for HDFS does not offer.

messages! {
    LocationsRequest {
        1 path: String [string, required],
        2 offset: u64 [uint64, required],
        3 length: u64 [uint64, required],
    }
    LocationsResponse {
        1 file: LocatedBlocks [message, required],
    }
    LocatedBlocks {
        2 blocks: Vec<LocatedBlock> [message, repeated],
    }
    LocatedBlock {
        1 block: Block [message, required],
        3 replicas: Vec<Replica> [message, repeated],
    }
    Block {
        4 bytes: u64 [uint64, required],
    }
    Replica {
        1 node: DataNode [message, required],
    }
    DataNode {
        1 ip: String [string, required],
        2 host: String [string, required],
    }
}
