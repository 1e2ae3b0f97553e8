<mujoco model="crawler">
  <compiler angle="radian"/>
  <option timestep="0.005"/>

  <default>
    <joint range="-0.9 0.9" armature="0.005" damping="0.02"/>
    <geom type="capsule" size="0.012" mass="0.04" contype="0" conaffinity="0" rgba="0.3 0.3 0.35 1"/>
    <motor ctrlrange="-4 4"/>
    <default class="foot">
      <geom type="sphere" size="0.018" mass="0.02" contype="1"/>
    </default>
  </default>

  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.8" rgb2="0.6 0.65 0.7" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="4 4" texuniform="true"/>
  </asset>

  <worldbody>
    <light pos="0 0 3" dir="0 0 -1" directional="true"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.118">
      <freejoint name="root"/>
      <geom type="box" size="0.14 0.08 0.025" mass="1.2" rgba="0.9 0.5 0.1 1"/>
      <site name="imu"/>
      <body name="front_left" pos="0.12 0.08 0">
        <joint name="front_left_swing" axis="0 0 -1"/>
        <joint name="front_left_lift" axis="1 0 0"/>
        <geom fromto="0 0 0 0 0.12 0"/>
        <geom fromto="0 0.12 0 0 0.14 -0.1"/>
        <geom class="foot" pos="0 0.14 -0.1"/>
      </body>
      <body name="front_right" pos="0.12 -0.08 0">
        <joint name="front_right_swing" axis="0 0 1"/>
        <joint name="front_right_lift" axis="-1 0 0"/>
        <geom fromto="0 0 0 0 -0.12 0"/>
        <geom fromto="0 -0.12 0 0 -0.14 -0.1"/>
        <geom class="foot" pos="0 -0.14 -0.1"/>
      </body>
      <body name="back_left" pos="-0.12 0.08 0">
        <joint name="back_left_swing" axis="0 0 -1"/>
        <joint name="back_left_lift" axis="1 0 0"/>
        <geom fromto="0 0 0 0 0.12 0"/>
        <geom fromto="0 0.12 0 0 0.14 -0.1"/>
        <geom class="foot" pos="0 0.14 -0.1"/>
      </body>
      <body name="back_right" pos="-0.12 -0.08 0">
        <joint name="back_right_swing" axis="0 0 1"/>
        <joint name="back_right_lift" axis="-1 0 0"/>
        <geom fromto="0 0 0 0 -0.12 0"/>
        <geom fromto="0 -0.12 0 0 -0.14 -0.1"/>
        <geom class="foot" pos="0 -0.14 -0.1"/>
      </body>
    </body>
  </worldbody>

  <!-- Torque motors. A positive swing moves a foot forward, and a positive lift raises it. -->
  <actuator>
    <motor name="front_left_swing" joint="front_left_swing"/>
    <motor name="front_right_swing" joint="front_right_swing"/>
    <motor name="back_left_swing" joint="back_left_swing"/>
    <motor name="back_right_swing" joint="back_right_swing"/>
    <motor name="front_left_lift" joint="front_left_lift"/>
    <motor name="front_right_lift" joint="front_right_lift"/>
    <motor name="back_left_lift" joint="back_left_lift"/>
    <motor name="back_right_lift" joint="back_right_lift"/>
  </actuator>

  <sensor>
    <gyro name="gyro" site="imu"/>
  </sensor>
</mujoco>
