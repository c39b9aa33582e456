<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x000000ff" complete_cpuset="0x000000ff" allowed_cpuset="0x000000ff" nodeset="0x00000003" complete_nodeset="0x00000003" allowed_nodeset="0x00000003" gp_index="1">
    <object type="Package" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="8">
      <object type="NUMANode" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="9" local_memory="2147483648">
        <page_type size="4096" count="524288"/>
      </object>
      <object type="Core" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="4">
        <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="2"/>
        <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="3"/>
      </object>
      <object type="Core" os_index="1" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="7">
        <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="5"/>
        <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="6"/>
      </object>
      <object type="Bridge" gp_index="100" bridge_type="0-1" depth="0" bridge_pci="0000:[00-0f]">
        <object type="PCIDev" gp_index="110" pci_busid="0000:00:02.0" pci_type="0300 [1a03:2000] [1a03:2000] 41"/>
        <object type="Bridge" gp_index="101" bridge_type="1-1" depth="1" bridge_pci="0000:[02-03]" pci_busid="0000:00:03.0" pci_type="0604 [10b5:8747] [0000:0000] ca">
          <object type="PCIDev" gp_index="200" pci_busid="0000:02:00.0" pci_type="0302 [10de:2335] [10de:0000] a1">
            <object type="OSDev" gp_index="300" name="nvml0" osdev_type="1">
              <info name="GPUModel" value="Model A"/>
              <info name="NVIDIAUUID" value="GPU-1"/>
            </object>
          </object>
          <object type="PCIDev" gp_index="201" pci_busid="0000:03:00.0" pci_type="0302 [10de:2335] [10de:0000] a1">
            <object type="OSDev" gp_index="301" name="nvml1" osdev_type="1">
              <info name="GPUModel" value="Model B"/>
              <info name="NVIDIAUUID" value="GPU-2"/>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x000000f0" complete_cpuset="0x000000f0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="16">
      <object type="NUMANode" os_index="1" cpuset="0x000000f0" complete_cpuset="0x000000f0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="17" local_memory="2147483648">
        <page_type size="4096" count="524288"/>
      </object>
      <object type="Core" os_index="2" cpuset="0x00000030" complete_cpuset="0x00000030" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="12">
        <object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="10"/>
        <object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="11"/>
      </object>
      <object type="Core" os_index="3" cpuset="0x000000c0" complete_cpuset="0x000000c0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="15">
        <object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="13"/>
        <object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="14"/>
      </object>
      <object type="Bridge" gp_index="102" bridge_type="0-1" depth="0" bridge_pci="0000:[10-1f]">
        <object type="PCIDev" gp_index="202" pci_busid="0000:11:00.0" pci_type="0302 [10de:2335] [10de:0000] a1">
          <object type="OSDev" gp_index="302" name="nvml2" osdev_type="1">
            <info name="GPUModel" value="Model A"/>
            <info name="NVIDIAUUID" value="GPU-3"/>
          </object>
        </object>
        <object type="PCIDev" gp_index="203" pci_busid="0000:12:00.0" pci_type="0302 [10de:2335] [10de:0000] a1">
          <object type="OSDev" gp_index="303" name="nvml3" osdev_type="1">
            <info name="GPUModel" value="Model A"/>
            <info name="NVIDIAUUID" value="GPU-4"/>
          </object>
        </object>
        <object type="PCIDev" gp_index="111" pci_busid="0000:13:00.0" pci_type="0207 [15b3:101b] [15b3:0007] 00">
          <object type="OSDev" gp_index="112" name="mlx5_0" osdev_type="3"/>
        </object>
      </object>
    </object>
  </object>
  <support name="discovery.pu"/>
  <support name="discovery.numa"/>
  <support name="discovery.numa_memory"/>
  <support name="custom.exported_support"/>
  <distances2 type="OSDev" nbobjs="2" kind="9" name="NVLinkBandwidth" indexing="gp">
    <indexes length="8">302 303 </indexes>
    <u64values length="28">1000000 50000 50000 1000000 </u64values>
  </distances2>
</topology>
